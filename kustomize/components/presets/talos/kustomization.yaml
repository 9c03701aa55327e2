# For Talos, which has its hosts directory elsewhere, and no room for Docker's. List it after the component mirror.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: kuik-image-cache-proxy}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kuik-image-cache-proxy
        annotations:
          kuik.enix.io/preset: talos
  - target: {kind: DaemonSet, annotationSelector: kuik.enix.io/mirror}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kuik-image-cache-proxy
      spec:
        template:
          spec:
            containers:
              - name: proxy
                volumeMounts:
                  - {mountPath: /etc/docker/certs.d, $patch: delete}
            volumes:
              - {name: hosts, hostPath: {path: /etc/cri/conf.d/hosts}}
              - {name: docker-certs, $patch: delete}
