groups:
  - name: kuik
    rules:
      # Any subset of the controllers may be installed, so a part is absent if it has been seen within a week.
      - record: kuik:controllers:count
        expr: count by (namespace) (kuik_build_info{container="controller"})
      - record: kuik:proxies:count
        expr: count by (namespace) (kube_image_keeper_proxy_build_info)
      - alert: KuikControllerAbsent
        expr: max_over_time(kuik:controllers:count[7d]) unless kuik:controllers:count
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the controller in {{ $labels.namespace }} answers. Run kubectl kuik doctor.
          runbook: docs/alerts.md#kuikcontrollerabsent
      - alert: KuikProxiesAbsent
        expr: max_over_time(kuik:proxies:count[7d]) unless kuik:proxies:count
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No node has a proxy that answers, so nothing is served from the cache. Run kubectl kuik doctor.
          runbook: docs/alerts.md#kuikproxiesabsent
      - alert: KuikNodesWithoutProxy
        expr: max(kuik_image_cache_nodes_without_proxy) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some nodes have no ready proxy, so their pods need their registries. Run kubectl kuik doctor.
          runbook: docs/alerts.md#kuiknodeswithoutproxy
      - alert: KuikAdmissionsNotArriving
        expr: >-
          max(kuik_image_cache_unadmitted_pods) > 0
          and sum(increase(kuik_image_cache_admissions_total[10m])) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pods are created, and the API server does not call the webhook. Run kubectl kuik doctor.
          runbook: docs/alerts.md#kuikadmissionsnotarriving
      - alert: KuikProxyPullsFailing
        expr: sum(increase(kuik_image_cache_proxy_failures_total[15m])) > 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Nodes ask their proxies for images that no source can supply. Run kubectl kuik status.
          runbook: docs/alerts.md#kuikproxypullsfailing
      - alert: KuikWorkloadsAtRisk
        expr: max(kuik_image_cache_workloads{verdict="at-risk"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Some workloads would not start if their registry went down. Run kubectl kuik audit -A -o wide.
          runbook: docs/alerts.md#kuikworkloadsatrisk
      - alert: KuikNoLeader
        expr: max by (namespace) (kuik_leader{container="controller"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica in {{ $labels.namespace }} leads, so nothing is reconciled. Read its /readyz.
          runbook: docs/alerts.md#kuiknoleader
      - alert: KuikPassesFailing
        expr: sum by (namespace) (rate(kuik_reconciles_total{result="error"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Passes keep failing in {{ $labels.namespace }}. Its log gives the cause.
          runbook: docs/alerts.md#kuikpassesfailing
      - alert: KuikImagesNotCached
        expr: sum(kube_image_keeper_controller_containers_with_cached_image{cached="false"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Containers use images that would not survive an outage. Run kubectl get cachedimages.
          runbook: docs/alerts.md#kuikimagesnotcached
      - alert: KuikCacheAlmostFull
        expr: max(kuik_image_cache_kept_bytes / (kuik_image_cache_capacity_bytes > 0)) >= 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Images in use or retained almost fill the cache. Enlarge its volume and --store-limit.
          runbook: docs/alerts.md#kuikcachealmostfull
      - alert: KuikCacheDamaged
        expr: sum(increase(kuik_image_cache_damaged_blobs_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The cache has found damaged content, which is fetched again. Check the cache's storage.
          runbook: docs/alerts.md#kuikcachedamaged
      - alert: KuikCacheHoldsLastCopy
        expr: max(kuik_image_cache_upstream_images{state="Lost"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A registry has lost images that the cache holds. Run kubectl kuik status, and export them.
          runbook: docs/alerts.md#kuikcacheholdslastcopy
      - alert: KuikTagHeld
        expr: max(kuik_image_cache_held_tags) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A tag stands for new content upstream, which pods do not get. Run kubectl kuik status.
          runbook: docs/alerts.md#kuiktagheld
      - alert: KuikTagPolicyNotReady
        expr: sum(kuik_tag_policy_objects{ready="false"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: New tags are not being picked up. Run flux get images all -A.
          runbook: docs/alerts.md#kuiktagpolicynotready
      - alert: KuikTagScanStale
        expr: max(kuik_tag_policy_stale_scans) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some repositories have not been scanned for three intervals. Run kubectl get imagerepositories -A.
          runbook: docs/alerts.md#kuiktagscanstale
      - alert: KuikPodsHaveNoAlternate
        expr: sum(kuik_image_failover_blocked_pods) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pods cannot pull, and no alternate qualifies. Read their NoAlternate events.
          runbook: docs/alerts.md#kuikpodshavenoalternate
      - alert: KuikImagesUncovered
        expr: max(kuik_image_failover_failing_sources{condition="Covered"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Images in use have no working alternate. Read status.uncovered of their source.
          runbook: docs/alerts.md#kuikimagesuncovered
      - alert: KuikMirrorNotFilled
        expr: max(kuik_image_failover_failing_sources{condition="Filled"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A mirror lacks copies of images in use. Read the condition Filled of its source.
          runbook: docs/alerts.md#kuikmirrornotfilled
      - alert: KuikEraserNodesFailing
        expr: sum(increase(pods_failed_run_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: An ImageJob failed on some nodes. Read its status.report.
          runbook: docs/alerts.md#kuikerasernodesfailing
      - alert: KuikTargetsNotReady
        expr: max(kuik_remote_sync_targets{ready="false"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Clusters lack their package, or are not healthy with it. Run kubectl get remoterootsyncsets -A.
          runbook: docs/alerts.md#kuiktargetsnotready
      - alert: KuikReleaseFailed
        expr: max by (resource, revision, images, target, cause) (kuik_remote_sync_failed_revision) > 0
        labels: {severity: warning}
        annotations:
          summary: "Revision {{ $labels.revision }} of {{ $labels.resource }}{{ with $labels.images }}, with {{ . }},{{ end }} has failed on {{ $labels.target }}: {{ $labels.cause }}. Run kubectl kuik status."
          runbook: docs/alerts.md#kuikreleasefailed
      - alert: KuikPackageUnavailable
        expr: max(kuik_remote_sync_unavailable_packages) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A package cannot be pulled or verified, so nothing new is rolled out. Run kubectl get remoterootsyncsets -A.
          runbook: docs/alerts.md#kuikpackageunavailable
