apiVersion: v1
kind: Namespace
metadata:
  name: kuik-remote-sync
  labels:
    pod-security.kubernetes.io/enforce: restricted
