# Generated from deploy/alerts.yaml by `cargo xtask generate`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kuik
  namespace: monitoring
spec:
  groups:
  - name: kuik
    rules:
    - expr: count by (namespace) (kuik_build_info{container="controller"})
      record: kuik:controllers:count
    - expr: count by (namespace) (kube_image_keeper_proxy_build_info)
      record: kuik:proxies:count
    - alert: KuikControllerAbsent
      annotations:
        runbook: docs/alerts.md#kuikcontrollerabsent
        summary: No replica of the controller in {{ $labels.namespace }} answers. Run kubectl kuik doctor.
      expr: max_over_time(kuik:controllers:count[7d]) unless kuik:controllers:count
      for: 5m
      labels:
        severity: critical
    - alert: KuikProxiesAbsent
      annotations:
        runbook: docs/alerts.md#kuikproxiesabsent
        summary: No node has a proxy that answers, so nothing is served from the cache. Run kubectl kuik doctor.
      expr: max_over_time(kuik:proxies:count[7d]) unless kuik:proxies:count
      for: 5m
      labels:
        severity: critical
    - alert: KuikNodesWithoutProxy
      annotations:
        runbook: docs/alerts.md#kuiknodeswithoutproxy
        summary: Some nodes have no ready proxy, so their pods need their registries. Run kubectl kuik doctor.
      expr: max(kuik_image_cache_nodes_without_proxy) > 0
      for: 15m
      labels:
        severity: warning
    - alert: KuikAdmissionsNotArriving
      annotations:
        runbook: docs/alerts.md#kuikadmissionsnotarriving
        summary: Pods are created, and the API server does not call the webhook. Run kubectl kuik doctor.
      expr: max(kuik_image_cache_unadmitted_pods) > 0 and sum(increase(kuik_image_cache_admissions_total[10m])) == 0
      for: 5m
      labels:
        severity: warning
    - alert: KuikProxyPullsFailing
      annotations:
        runbook: docs/alerts.md#kuikproxypullsfailing
        summary: Nodes ask their proxies for images that no source can supply. Run kubectl kuik status.
      expr: sum(increase(kuik_image_cache_proxy_failures_total[15m])) > 2
      for: 5m
      labels:
        severity: critical
    - alert: KuikWorkloadsAtRisk
      annotations:
        runbook: docs/alerts.md#kuikworkloadsatrisk
        summary: Some workloads would not start if their registry went down. Run kubectl kuik audit -A -o wide.
      expr: max(kuik_image_cache_workloads{verdict="at-risk"}) > 0
      for: 30m
      labels:
        severity: warning
    - alert: KuikNoLeader
      annotations:
        runbook: docs/alerts.md#kuiknoleader
        summary: No replica in {{ $labels.namespace }} leads, so nothing is reconciled. Read its /readyz.
      expr: max by (namespace) (kuik_leader{container="controller"}) == 0
      for: 5m
      labels:
        severity: critical
    - alert: KuikPassesFailing
      annotations:
        runbook: docs/alerts.md#kuikpassesfailing
        summary: Passes keep failing in {{ $labels.namespace }}. Its log gives the cause.
      expr: sum by (namespace) (rate(kuik_reconciles_total{result="error"}[10m])) > 0
      for: 30m
      labels:
        severity: warning
    - alert: KuikImagesNotCached
      annotations:
        runbook: docs/alerts.md#kuikimagesnotcached
        summary: Containers use images that would not survive an outage. Run kubectl get cachedimages.
      expr: sum(kube_image_keeper_controller_containers_with_cached_image{cached="false"}) > 0
      for: 30m
      labels:
        severity: warning
    - alert: KuikCacheAlmostFull
      annotations:
        runbook: docs/alerts.md#kuikcachealmostfull
        summary: Images in use or retained almost fill the cache. Enlarge its volume and --store-limit.
      expr: max(kuik_image_cache_kept_bytes / (kuik_image_cache_capacity_bytes > 0)) >= 0.85
      for: 15m
      labels:
        severity: warning
    - alert: KuikCacheDamaged
      annotations:
        runbook: docs/alerts.md#kuikcachedamaged
        summary: The cache has found damaged content, which is fetched again. Check the cache's storage.
      expr: sum(increase(kuik_image_cache_damaged_blobs_total[1h])) > 0
      labels:
        severity: warning
    - alert: KuikCacheHoldsLastCopy
      annotations:
        runbook: docs/alerts.md#kuikcacheholdslastcopy
        summary: A registry has lost images that the cache holds. Run kubectl kuik status, and export them.
      expr: max(kuik_image_cache_upstream_images{state="Lost"}) > 0
      for: 15m
      labels:
        severity: warning
    - alert: KuikTagHeld
      annotations:
        runbook: docs/alerts.md#kuiktagheld
        summary: A tag stands for new content upstream, which pods do not get. Run kubectl kuik status.
      expr: max(kuik_image_cache_held_tags) > 0
      for: 5m
      labels:
        severity: warning
    - alert: KuikTagPolicyNotReady
      annotations:
        runbook: docs/alerts.md#kuiktagpolicynotready
        summary: New tags are not being picked up. Run flux get images all -A.
      expr: sum(kuik_tag_policy_objects{ready="false"}) > 0
      for: 1h
      labels:
        severity: warning
    - alert: KuikTagScanStale
      annotations:
        runbook: docs/alerts.md#kuiktagscanstale
        summary: Some repositories have not been scanned for three intervals. Run kubectl get imagerepositories -A.
      expr: max(kuik_tag_policy_stale_scans) > 0
      for: 15m
      labels:
        severity: warning
    - alert: KuikPodsHaveNoAlternate
      annotations:
        runbook: docs/alerts.md#kuikpodshavenoalternate
        summary: Pods cannot pull, and no alternate qualifies. Read their NoAlternate events.
      expr: sum(kuik_image_failover_blocked_pods) > 0
      for: 5m
      labels:
        severity: critical
    - alert: KuikImagesUncovered
      annotations:
        runbook: docs/alerts.md#kuikimagesuncovered
        summary: Images in use have no working alternate. Read status.uncovered of their source.
      expr: max(kuik_image_failover_failing_sources{condition="Covered"}) > 0
      for: 1h
      labels:
        severity: warning
    - alert: KuikMirrorNotFilled
      annotations:
        runbook: docs/alerts.md#kuikmirrornotfilled
        summary: A mirror lacks copies of images in use. Read the condition Filled of its source.
      expr: max(kuik_image_failover_failing_sources{condition="Filled"}) > 0
      for: 1h
      labels:
        severity: warning
    - alert: KuikEraserNodesFailing
      annotations:
        runbook: docs/alerts.md#kuikerasernodesfailing
        summary: An ImageJob failed on some nodes. Read its status.report.
      expr: sum(increase(pods_failed_run_total[1h])) > 0
      labels:
        severity: warning
    - alert: KuikTargetsNotReady
      annotations:
        runbook: docs/alerts.md#kuiktargetsnotready
        summary: Clusters lack their package, or are not healthy with it. Run kubectl get remoterootsyncsets -A.
      expr: max(kuik_remote_sync_targets{ready="false"}) > 0
      for: 30m
      labels:
        severity: warning
    - alert: KuikReleaseFailed
      annotations:
        runbook: docs/alerts.md#kuikreleasefailed
        summary: 'Revision {{ $labels.revision }} of {{ $labels.resource }}{{ with $labels.images }}, with {{ . }},{{ end }} has failed on {{ $labels.target }}: {{ $labels.cause }}. Run kubectl kuik status.'
      expr: max by (resource, revision, images, target, cause) (kuik_remote_sync_failed_revision) > 0
      labels:
        severity: warning
    - alert: KuikPackageUnavailable
      annotations:
        runbook: docs/alerts.md#kuikpackageunavailable
        summary: A package cannot be pulled or verified, so nothing new is rolled out. Run kubectl get remoterootsyncsets -A.
      expr: max(kuik_remote_sync_unavailable_packages) > 0
      for: 15m
      labels:
        severity: warning
