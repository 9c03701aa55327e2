# A description names up to ten subjects. A release replaces https://kuik.example/docs with the address of its manual.
groups:
  - name: kuik
    rules:
      # Any subset of the controllers may be installed, so a part is absent if it has been seen within a week.
      - record: kuik:controllers:count
        expr: count by (namespace, app_kubernetes_io_name) (kuik_build_info{container="controller"})
      - record: kuik:proxies:count
        expr: count by (namespace) (kube_image_keeper_proxy_build_info)
      - alert: KuikRegistryDown
        expr: min by (registry) (kuik_image_cache_outage_start_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: &outage >-
            {{ $labels.registry }} has been down since {{ humanizeTimestamp $value }}.
            Pulls served from the cache: {{ with printf "max(kuik_image_cache_outage_rescued_pulls{registry='%s'})" $labels.registry | query }}{{ first . | value | printf "%.0f" }}{{ end }}.
            Workloads covered: {{ with printf "max(kuik_image_cache_outage_workloads{registry='%s',covered='true'})" $labels.registry | query }}{{ first . | value | printf "%.0f" }}{{ end }}.
            Not covered: {{ with printf "max(kuik_image_cache_outage_workloads{registry='%s',covered='false'})" $labels.registry | query }}{{ first . | value | printf "%.0f" }}{{ end }}.
          runbook: docs/alerts.md#kuikregistrydown
          runbook_url: https://kuik.example/docs/alerts.md#kuikregistrydown
      - alert: KuikOutageNotCovered
        expr: >-
          min by (registry) (kuik_image_cache_outage_start_seconds)
          and on (registry) kuik_image_cache_outage_workloads{covered="false"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: *outage
          description: >-
            Not covered: {{ range $i, $s := query (printf "group by (subject) (kuik_problem{problem='outage of %s'})" $labels.registry) | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuikoutagenotcovered
          runbook_url: https://kuik.example/docs/alerts.md#kuikoutagenotcovered
      - alert: KuikControllerAbsent
        # A series without the controller's name stands for its whole namespace.
        expr: >-
          (max_over_time(kuik:controllers:count{app_kubernetes_io_name!=""}[7d]) unless kuik:controllers:count)
          or (max_over_time(kuik:controllers:count{app_kubernetes_io_name=""}[7d]) unless on (namespace) kuik:controllers:count)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ or $labels.app_kubernetes_io_name "the controller" }} in {{ $labels.namespace }} answers. Run kubectl kuik doctor.
          runbook: docs/alerts.md#kuikcontrollerabsent
          runbook_url: https://kuik.example/docs/alerts.md#kuikcontrollerabsent
      - alert: KuikProxiesAbsent
        expr: max_over_time(kuik:proxies:count[7d]) unless kuik:proxies:count
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No node has a proxy that answers, so nothing is served from the cache. Run kubectl kuik doctor.
          runbook: docs/alerts.md#kuikproxiesabsent
          runbook_url: https://kuik.example/docs/alerts.md#kuikproxiesabsent
      - alert: KuikNodesWithoutProxy
        expr: max(kuik_image_cache_nodes_without_proxy) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some nodes have no ready proxy, so their pods need their registries. Run kubectl kuik doctor.
          description: >-
            Nodes: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='no-proxy'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuiknodeswithoutproxy
          runbook_url: https://kuik.example/docs/alerts.md#kuiknodeswithoutproxy
      - alert: KuikAdmissionsNotArriving
        expr: >-
          max(kuik_image_cache_unadmitted_pods) > 0
          and sum(increase(kuik_image_cache_admissions_total[10m])) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pods are created, and the API server does not call the webhook. Run kubectl kuik doctor.
          runbook: docs/alerts.md#kuikadmissionsnotarriving
          runbook_url: https://kuik.example/docs/alerts.md#kuikadmissionsnotarriving
      - alert: KuikProxyPullsFailing
        expr: sum(increase(kuik_image_cache_proxy_failures_total[15m])) > 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Nodes ask their proxies for images that no source can supply. Run kubectl kuik status.
          description: >-
            Proxies: {{ range $i, $s := query "topk(10, sum by (pod) (increase(kuik_image_cache_proxy_failures_total[15m])) > 0)" | sortByLabel "pod" }}{{ if $i }}, {{ end }}{{ $s.Labels.pod }}{{ end }}
          runbook: docs/alerts.md#kuikproxypullsfailing
          runbook_url: https://kuik.example/docs/alerts.md#kuikproxypullsfailing
      - alert: KuikWorkloadsAtRisk
        expr: max(kuik_image_cache_workloads{verdict="at-risk"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Some workloads would not start if their registry went down. Run kubectl kuik audit -A -o wide.
          description: >-
            Workloads: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='at-risk'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuikworkloadsatrisk
          runbook_url: https://kuik.example/docs/alerts.md#kuikworkloadsatrisk
      - alert: KuikNoLeader
        expr: max by (namespace, app_kubernetes_io_name) (kuik_leader{container="controller"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ or $labels.app_kubernetes_io_name "the controller" }} in {{ $labels.namespace }} leads, so nothing is reconciled. Read its /readyz.
          runbook: docs/alerts.md#kuiknoleader
          runbook_url: https://kuik.example/docs/alerts.md#kuiknoleader
      - alert: KuikPassesFailing
        expr: sum by (namespace, app_kubernetes_io_name) (rate(kuik_reconciles_total{result="error"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The passes of {{ or $labels.app_kubernetes_io_name "the controller" }} in {{ $labels.namespace }} keep failing. Its log gives the cause.
          runbook: docs/alerts.md#kuikpassesfailing
          runbook_url: https://kuik.example/docs/alerts.md#kuikpassesfailing
      - alert: KuikImagesNotCached
        expr: sum(kube_image_keeper_controller_containers_with_cached_image{cached="false"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Containers use images that would not survive an outage. Run kubectl get cachedimages.
          description: >-
            Images: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='not-cached'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuikimagesnotcached
          runbook_url: https://kuik.example/docs/alerts.md#kuikimagesnotcached
      - alert: KuikCacheAlmostFull
        expr: max(kuik_image_cache_kept_bytes / (kuik_image_cache_capacity_bytes > 0)) >= 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Images in use or retained almost fill the cache. Enlarge its volume and --store-limit.
          runbook: docs/alerts.md#kuikcachealmostfull
          runbook_url: https://kuik.example/docs/alerts.md#kuikcachealmostfull
      - alert: KuikCacheDamaged
        expr: sum(increase(kuik_image_cache_damaged_blobs_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The cache has found damaged content, which is fetched again. Check the cache's storage.
          runbook: docs/alerts.md#kuikcachedamaged
          runbook_url: https://kuik.example/docs/alerts.md#kuikcachedamaged
      - alert: KuikCacheHoldsLastCopy
        expr: max(kuik_image_cache_upstream_images{state="Lost"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A registry has lost images that the cache holds. Run kubectl kuik status, and export them.
          description: >-
            Images: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='last-copy'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuikcacheholdslastcopy
          runbook_url: https://kuik.example/docs/alerts.md#kuikcacheholdslastcopy
      - alert: KuikTagHeld
        expr: max(kuik_image_cache_held_tags) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A tag stands for new content upstream, which pods do not get. Run kubectl kuik status.
          description: >-
            Tags: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='held-tag'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuiktagheld
          runbook_url: https://kuik.example/docs/alerts.md#kuiktagheld
      - alert: KuikTagPolicyNotReady
        expr: sum(kuik_tag_policy_objects{ready="false"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: New tags are not being picked up. Run flux get images all -A.
          description: >-
            Resources: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='tag-policy-not-ready'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuiktagpolicynotready
          runbook_url: https://kuik.example/docs/alerts.md#kuiktagpolicynotready
      - alert: KuikTagScanStale
        expr: max(kuik_tag_policy_stale_scans) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some repositories have not been scanned for three intervals. Run kubectl get imagerepositories -A.
          description: >-
            ImageRepositories: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='stale-scan'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuiktagscanstale
          runbook_url: https://kuik.example/docs/alerts.md#kuiktagscanstale
      - alert: KuikPodsHaveNoAlternate
        expr: sum(kuik_image_failover_blocked_pods) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pods cannot pull, and no alternate qualifies. Read their NoAlternate events.
          description: >-
            Pods: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='no-alternate'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuikpodshavenoalternate
          runbook_url: https://kuik.example/docs/alerts.md#kuikpodshavenoalternate
      - alert: KuikImagesUncovered
        expr: max(kuik_image_failover_failing_sources{condition="Covered"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Images in use have no working alternate. Read status.uncovered of their source.
          description: >-
            Images: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='uncovered'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuikimagesuncovered
          runbook_url: https://kuik.example/docs/alerts.md#kuikimagesuncovered
      - alert: KuikMirrorNotFilled
        expr: max(kuik_image_failover_failing_sources{condition="Filled"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A mirror lacks copies of images in use. Read the condition Filled of its source.
          description: >-
            Images: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='unfilled'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuikmirrornotfilled
          runbook_url: https://kuik.example/docs/alerts.md#kuikmirrornotfilled
      - alert: KuikEraserNodesFailing
        expr: sum(increase(pods_failed_run_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: An ImageJob failed on some nodes. Read its status.report.
          description: >-
            Nodes: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='eraser-node-failed'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuikerasernodesfailing
          runbook_url: https://kuik.example/docs/alerts.md#kuikerasernodesfailing
      - alert: KuikTargetsNotReady
        expr: max(kuik_remote_sync_targets{ready="false"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Clusters lack their package, or are not healthy with it. Run kubectl get remoterootsyncsets -A.
          description: >-
            Targets: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='target-not-ready'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuiktargetsnotready
          runbook_url: https://kuik.example/docs/alerts.md#kuiktargetsnotready
      - alert: KuikReleaseFailed
        expr: max by (resource, revision, images, target, cause) (kuik_remote_sync_failed_revision) > 0
        labels: {severity: warning}
        annotations:
          summary: "Revision {{ $labels.revision }} of {{ $labels.resource }}{{ with $labels.images }}, with {{ . }},{{ end }} has failed on {{ $labels.target }}: {{ $labels.cause }}. Run kubectl kuik status."
          runbook: docs/alerts.md#kuikreleasefailed
          runbook_url: https://kuik.example/docs/alerts.md#kuikreleasefailed
      - alert: KuikPackageUnavailable
        expr: max(kuik_remote_sync_unavailable_packages) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A package cannot be pulled or verified, so nothing new is rolled out. Run kubectl get remoterootsyncsets -A.
          description: >-
            Resources: {{ range $i, $s := query "group by (subject) (kuik_problem{problem='package-unavailable'})" | sortByLabel "subject" }}{{ if $i }}, {{ end }}{{ $s.Labels.subject }}{{ end }}
          runbook: docs/alerts.md#kuikpackageunavailable
          runbook_url: https://kuik.example/docs/alerts.md#kuikpackageunavailable
