apiVersion: v1
kind: Namespace
metadata:
  name: kuik-image-failover
  labels:
    pod-security.kubernetes.io/enforce: restricted
