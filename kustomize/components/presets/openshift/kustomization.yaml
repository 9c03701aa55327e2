# For OpenShift. The pods have a fixed user, and some use the host, which takes security context constraints.
# Its mirror is the component crio-mirror. It cannot have peers.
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
  # The cluster's own registry has a certificate from this authority, which OpenShift puts into every pod.
  - target: {kind: Deployment|DaemonSet, name: "kuik-(image-cache.*|tag-policy|image-failover|node-eraser|remote-sync)"}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --root-certificate-authorities=/var/run/secrets/kubernetes.io/serviceaccount/service-ca.crt}
  - target: {kind: Deployment, name: kuik-image-cache}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--ignore-namespaces=openshift,openshift-*"}
  # SELinux keeps an ordinary container from CRI-O's socket.
  - target: {kind: Deployment, name: kuik-node-eraser}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --agent-selinux-type=spc_t}
