# For OpenShift. The pods have a fixed user, and some use the host, which takes security context constraints.
# Add neither of the components mirror and peers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - constraints.yaml
patches:
  - target: {kind: DaemonSet, name: kuik-image-cache-proxy}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kuik-image-cache-proxy
        annotations:
          kuik.enix.io/preset: openshift
