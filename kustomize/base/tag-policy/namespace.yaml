apiVersion: v1
kind: Namespace
metadata:
  name: kuik-tag-policy
  labels:
    pod-security.kubernetes.io/enforce: restricted
