apiVersion: apps/v1
kind: Deployment
metadata:
  name: kuik-tag-policy
  namespace: kuik-tag-policy
spec:
  replicas: 2
  template:
    spec:
      priorityClassName: kuik-tag-policy
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kuik-tag-policy
              app.kubernetes.io/component: controller
