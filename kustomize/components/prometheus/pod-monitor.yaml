apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kuik
  namespace: monitoring
spec:
  namespaceSelector:
    matchNames: [kuik-image-cache, kuik-tag-policy, kuik-image-failover, kuik-node-eraser, kuik-remote-sync]
  selector:
    matchLabels:
      app.kubernetes.io/part-of: kuik
  # By this, the alerts tell controllers apart that share a namespace.
  podTargetLabels: [app.kubernetes.io/name]
  podMetricsEndpoints:
    - port: admin
