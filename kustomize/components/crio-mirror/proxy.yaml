apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kuik-image-cache-proxy
  namespace: kuik-image-cache
spec:
  template:
    spec:
      # CRI-O's files belong to root, and SELinux keeps them from an ordinary container. The proxy still has no capability.
      securityContext:
        runAsNonRoot: false
        runAsUser: 0
        runAsGroup: 0
        seLinuxOptions: {type: spc_t}
      containers:
        - name: proxy
          volumeMounts:
            - {name: containers, mountPath: /etc/containers, readOnly: true}
            - {name: drop-ins, mountPath: /etc/containers/registries.conf.d}
            - {name: crio, mountPath: /etc/crio, readOnly: true}
      volumes:
        # The node's own mirrors and signature policies are read from the first and the last.
        - name: containers
          hostPath: {path: /etc/containers, type: DirectoryOrCreate}
        - name: drop-ins
          hostPath: {path: /etc/containers/registries.conf.d, type: DirectoryOrCreate}
        - name: crio
          hostPath: {path: /etc/crio, type: DirectoryOrCreate}
