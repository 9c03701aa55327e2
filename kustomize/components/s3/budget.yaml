apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kuik-image-cache
  namespace: kuik-image-cache
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: kuik-image-cache
      app.kubernetes.io/component: controller
