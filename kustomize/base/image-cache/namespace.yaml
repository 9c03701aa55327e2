apiVersion: v1
kind: Namespace
metadata:
  name: kuik-image-cache
  labels:
    # The proxy is on the host's network.
    pod-security.kubernetes.io/enforce: privileged
