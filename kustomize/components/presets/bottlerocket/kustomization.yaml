# For EKS with Bottlerocket. The controllers log in to ECR. Its mirror is the component platform-mirror.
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
          kuik.enix.io/preset: bottlerocket
  - target: {kind: Deployment, name: "kuik-(image-cache|image-failover|node-eraser|remote-sync)"}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --cloud-logins=aws}
