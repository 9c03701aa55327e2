apiVersion: v1
kind: Namespace
metadata:
  name: kuik-node-eraser
  labels:
    # The agent mounts the runtime's socket.
    pod-security.kubernetes.io/enforce: privileged
