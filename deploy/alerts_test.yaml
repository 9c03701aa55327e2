# Each alert has a case in which it alone fires, and a near miss in which none does. Both look at the 130th minute.
rule_files: [alerts.yaml]
tests:
  - name: KuikControllerAbsent fires
    interval: 1m
    input_series:
      - {series: 'kuik_build_info{namespace="a",container="controller"}', values: 1x9 stale}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 130m, exp_samples: [{labels: '{alertname="KuikControllerAbsent"}', value: 1}]}
  - name: KuikControllerAbsent is silent when a pod has been replaced
    interval: 1m
    input_series:
      - {series: 'kuik_build_info{namespace="a",container="controller",pod="old"}', values: 1x9 stale}
      - {series: 'kuik_build_info{namespace="a",container="controller",pod="new"}', values: _x11 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikControllerAbsent fires for one controller of a shared namespace
    interval: 1m
    input_series:
      - {series: 'kuik_build_info{namespace="a",container="controller",app_kubernetes_io_name="gone"}', values: 1x9 stale}
      - {series: 'kuik_build_info{namespace="a",container="controller",app_kubernetes_io_name="other"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikControllerAbsent"}', value: 1}]}
  - name: KuikControllerAbsent is silent when the scrape has gained the controller's name
    interval: 1m
    input_series:
      - {series: 'kuik_build_info{namespace="a",container="controller"}', values: 1x9 stale}
      - {series: 'kuik_build_info{namespace="a",container="controller",app_kubernetes_io_name="named"}', values: _x10 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikRegistryDown fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_outage_start_seconds{registry="r.example"}', values: 60x200}
      - {series: 'kuik_image_cache_outage_workloads{registry="r.example",covered="false"}', values: 0x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikRegistryDown"}', value: 1}]}
  - name: KuikRegistryDown and KuikOutageNotCovered are silent when a registry is down for two minutes
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_outage_start_seconds{registry="r.example"}', values: _x128 60x2}
      - {series: 'kuik_image_cache_outage_workloads{registry="r.example",covered="false"}', values: _x128 1x2}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikOutageNotCovered fires beside it, and tells the whole outage
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_outage_start_seconds{registry="r.example"}', values: 1767237120x200}
      - {series: 'kuik_image_cache_outage_rescued_pulls{registry="r.example"}', values: 41x200}
      - {series: 'kuik_image_cache_outage_workloads{registry="r.example",covered="true"}', values: 17x200}
      - {series: 'kuik_image_cache_outage_workloads{registry="r.example",covered="false"}', values: 2x200}
      - {series: 'kuik_problem{problem="outage of r.example",subject="Deployment shop/billing"}', values: 1x200}
      - {series: 'kuik_problem{problem="outage of r.example",subject="CronJob shop/report"}', values: 1x200}
      - {series: 'kuik_problem{problem="outage of other.example",subject="Deployment blog/web"}', values: 1x200}
    promql_expr_test:
      - expr: *firing
        eval_time: 130m
        exp_samples: [{labels: '{alertname="KuikRegistryDown"}', value: 1}, {labels: '{alertname="KuikOutageNotCovered"}', value: 1}]
    alert_rule_test:
      - alertname: KuikOutageNotCovered
        eval_time: 130m
        exp_alerts:
          - exp_labels: {registry: r.example, severity: critical}
            exp_annotations:
              summary: >-
                r.example has been down since 2026-01-01 03:12:00 +0000 UTC.
                Pulls served from the cache: 41. Workloads covered: 17. Not covered: 2.
              description: "Not covered: CronJob shop/report, Deployment shop/billing"
              runbook: docs/alerts.md#kuikoutagenotcovered
              runbook_url: https://kuik.example/docs/alerts.md#kuikoutagenotcovered
  - name: KuikProxiesAbsent fires
    interval: 1m
    input_series:
      - {series: 'kube_image_keeper_proxy_build_info{namespace="a"}', values: 1x9 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikProxiesAbsent"}', value: 1}]}
  - name: KuikProxiesAbsent is silent when one node has left
    interval: 1m
    input_series:
      - {series: 'kube_image_keeper_proxy_build_info{namespace="a",pod="gone"}', values: 1x9 stale}
      - {series: 'kube_image_keeper_proxy_build_info{namespace="a",pod="other"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikNodesWithoutProxy fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_nodes_without_proxy', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikNodesWithoutProxy"}', value: 1}]}
  - name: KuikNodesWithoutProxy is silent when a node has just joined
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_nodes_without_proxy', values: 0x124 1x75}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikAdmissionsNotArriving fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_unadmitted_pods', values: 0x99 1x100}
      - {series: 'kuik_image_cache_admissions_total', values: 7x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikAdmissionsNotArriving"}', value: 1}]}
  - name: KuikAdmissionsNotArriving is silent when one pod was missed while others arrive
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_unadmitted_pods', values: 1x200}
      - {series: 'kuik_image_cache_admissions_total', values: 0+1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikProxyPullsFailing fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_proxy_failures_total', values: 0+1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikProxyPullsFailing"}', value: 1}]}
  - name: KuikProxyPullsFailing is silent when a single request has failed
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_proxy_failures_total', values: 0x119 1x80}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikWorkloadsAtRisk fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_workloads{verdict="at-risk"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikWorkloadsAtRisk"}', value: 1}]}
  - name: KuikWorkloadsAtRisk is silent when a new image is being cached
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_workloads{verdict="at-risk"}', values: 0x119 1x80}
      - {series: 'kuik_image_cache_workloads{verdict="on-nodes"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikNoLeader fires
    interval: 1m
    input_series:
      - {series: 'kuik_leader{namespace="a",container="controller"}', values: 0x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikNoLeader"}', value: 1}]}
  - name: KuikNoLeader is silent when a replica stands by
    interval: 1m
    input_series:
      - {series: 'kuik_leader{namespace="a",container="controller",pod="standby"}', values: 0x200}
      - {series: 'kuik_leader{namespace="a",container="controller",pod="leader"}', values: 1x200}
      - {series: 'kuik_leader{namespace="b",container="proxy"}', values: 0x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikPassesFailing fires
    interval: 1m
    input_series:
      - {series: 'kuik_reconciles_total{namespace="a",result="error"}', values: 0+1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikPassesFailing"}', value: 1}]}
  - name: KuikPassesFailing is silent when writes conflict
    interval: 1m
    input_series:
      - {series: 'kuik_reconciles_total{namespace="a",result="conflict"}', values: 0+1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikImagesNotCached fires
    interval: 1m
    input_series:
      - {series: 'kube_image_keeper_controller_containers_with_cached_image{cached="false"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikImagesNotCached"}', value: 1}]}
  - name: KuikImagesNotCached is silent when a new image is being cached
    interval: 1m
    input_series:
      - {series: 'kube_image_keeper_controller_containers_with_cached_image{cached="false"}', values: 0x119 1x80}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikCacheAlmostFull fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_kept_bytes', values: 90x200}
      - {series: 'kuik_image_cache_capacity_bytes', values: 100x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikCacheAlmostFull"}', value: 1}]}
  - name: KuikCacheAlmostFull is silent when a bucket has no limit
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_kept_bytes', values: 90x200}
      - {series: 'kuik_image_cache_capacity_bytes', values: 0x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikCacheDamaged fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_damaged_blobs_total', values: 0x99 1x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikCacheDamaged"}', value: 1}]}
  - name: KuikCacheDamaged is silent when the damage is old
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_damaged_blobs_total', values: 2x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikCacheHoldsLastCopy fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_upstream_images{state="Lost"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikCacheHoldsLastCopy"}', value: 1}]}
  - name: KuikCacheHoldsLastCopy is silent when a tag has moved
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_upstream_images{state="Moved"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikTagHeld fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_held_tags', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikTagHeld"}', value: 1}]}
  - name: KuikTagHeld is silent when a tag has been released
    interval: 1m
    input_series:
      - {series: 'kuik_image_cache_held_tags', values: 1x120 0x80}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikTagPolicyNotReady fires
    interval: 1m
    input_series:
      - {series: 'kuik_tag_policy_objects{ready="false"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikTagPolicyNotReady"}', value: 1}]}
  - name: KuikTagPolicyNotReady is silent when all are ready
    interval: 1m
    input_series:
      - {series: 'kuik_tag_policy_objects{ready="true"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikTagScanStale fires
    interval: 1m
    input_series:
      - {series: 'kuik_tag_policy_stale_scans', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikTagScanStale"}', value: 1}]}
  - name: KuikTagScanStale is silent when scans have resumed
    interval: 1m
    input_series:
      - {series: 'kuik_tag_policy_stale_scans', values: 1x99 0x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikPodsHaveNoAlternate fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_failover_blocked_pods', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikPodsHaveNoAlternate"}', value: 1}]}
  - name: KuikPodsHaveNoAlternate is silent when a pod has only just failed
    interval: 1m
    input_series:
      - {series: 'kuik_image_failover_blocked_pods', values: 0x127 1x72}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikImagesUncovered fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_failover_failing_sources{condition="Covered"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikImagesUncovered"}', value: 1}]}
  - name: KuikImagesUncovered is silent when a new image has not been copied yet
    interval: 1m
    input_series:
      - {series: 'kuik_image_failover_failing_sources{condition="Covered"}', values: 0x99 1x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikMirrorNotFilled fires
    interval: 1m
    input_series:
      - {series: 'kuik_image_failover_failing_sources{condition="Filled"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikMirrorNotFilled"}', value: 1}]}
  - name: KuikMirrorNotFilled is silent when copies have only just begun
    interval: 1m
    input_series:
      - {series: 'kuik_image_failover_failing_sources{condition="Filled"}', values: 0x99 1x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikEraserNodesFailing fires
    interval: 1m
    input_series:
      - {series: 'pods_failed_run_total', values: 0x99 1x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikEraserNodesFailing"}', value: 1}]}
  - name: KuikEraserNodesFailing is silent when the failures are old
    interval: 1m
    input_series:
      - {series: 'pods_failed_run_total', values: 3x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikTargetsNotReady fires
    interval: 1m
    input_series:
      - {series: 'kuik_remote_sync_targets{ready="false"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikTargetsNotReady"}', value: 1}]}
  - name: KuikTargetsNotReady is silent when a rollout has ended
    interval: 1m
    input_series:
      - {series: 'kuik_remote_sync_targets{ready="false"}', values: 1x20 0x179}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikReleaseFailed fires
    interval: 1m
    input_series:
      - {series: 'kuik_remote_sync_failed_revision{resource="shop/web",revision="0a",target="Secret canary",cause="it crashes"}', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikReleaseFailed"}', value: 1}]}
  - name: KuikReleaseFailed is silent once a later revision has come
    interval: 1m
    input_series:
      - {series: 'kuik_remote_sync_failed_revision{resource="shop/web",revision="0a",target="Secret canary",cause="it crashes"}', values: 1x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
  - name: KuikPackageUnavailable fires
    interval: 1m
    input_series:
      - {series: 'kuik_remote_sync_unavailable_packages', values: 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: [{labels: '{alertname="KuikPackageUnavailable"}', value: 1}]}
  - name: KuikPackageUnavailable is silent when a registry has only just failed
    interval: 1m
    input_series:
      - {series: 'kuik_remote_sync_unavailable_packages', values: 0x124 1x75}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m, exp_samples: []}
