apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kuik-image-cache-proxy
  namespace: kuik-image-cache
  annotations:
    # A preset finds by this that there are host paths to change.
    kuik.enix.io/mirror: "true"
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
            - {name: docker-certs, mountPath: /etc/docker/certs.d, readOnly: true}
      volumes:
        - name: hosts
          hostPath: {path: /etc/containerd/certs.d, type: DirectoryOrCreate}
        # containerd may read certificates here too, which a default mirror must not hide.
        - name: docker-certs
          hostPath: {path: /etc/docker/certs.d, type: DirectoryOrCreate}
