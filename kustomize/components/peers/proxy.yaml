apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kuik-image-cache-proxy
  namespace: kuik-image-cache
  annotations:
    # A preset finds by this that there are host paths to change.
    kuik.enix.io/peers: "true"
spec:
  template:
    spec:
      # containerd's socket and files belong to root. The proxy still has no capability.
      securityContext:
        runAsNonRoot: false
        runAsUser: 0
        runAsGroup: 0
      containers:
        - name: proxy
          env:
            - name: KUIK_NODE_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
          volumeMounts:
            # The socket is a new file whenever containerd restarts, so its directory is mounted. Without
            # the propagation, the mounts of other containers below it could not be released.
            - {name: containerd, mountPath: /run/containerd, readOnly: true, mountPropagation: HostToContainer}
            - {name: content, mountPath: /var/lib/containerd/io.containerd.content.v1.content, readOnly: true}
            - {name: scratch, mountPath: /var/cache/kuik}
      volumes:
        # A node with another runtime gets empty directories, and still has its proxy.
        - name: containerd
          hostPath: {path: /run/containerd, type: DirectoryOrCreate}
        - name: content
          hostPath: {path: /var/lib/containerd/io.containerd.content.v1.content, type: DirectoryOrCreate}
        - name: scratch
          emptyDir: {}
