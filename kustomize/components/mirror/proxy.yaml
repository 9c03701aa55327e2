apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kuik-image-cache-proxy
  namespace: kuik-image-cache
spec:
  template:
    spec:
      # containerd's files belong to root. The proxy still has no capability.
      securityContext:
        runAsNonRoot: false
        runAsUser: 0
        runAsGroup: 0
      containers:
        - name: proxy
          volumeMounts:
            - {name: hosts, mountPath: /etc/containerd/certs.d}
      volumes:
        - name: hosts
          hostPath: {path: /etc/containerd/certs.d, type: DirectoryOrCreate}
