apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kuik-node-eraser
labels:
  - pairs:
      app.kubernetes.io/name: kuik-node-eraser
      app.kubernetes.io/part-of: kuik
resources:
  - ../../../deploy/crds/node-eraser
  - namespace.yaml
  - rbac.yaml
  - view.yaml
  - agent-rbac.yaml
  - controller.yaml
