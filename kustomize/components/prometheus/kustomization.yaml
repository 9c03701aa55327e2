# For Prometheus Operator. Include it once, whichever controllers are installed.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - pod-monitor.yaml
  - rules.yaml
