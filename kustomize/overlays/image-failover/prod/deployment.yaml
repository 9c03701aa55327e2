apiVersion: apps/v1
kind: Deployment
metadata:
  name: kuik-image-failover
  namespace: kuik-image-failover
spec:
  replicas: 2
  template:
    spec:
      priorityClassName: kuik-image-failover
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kuik-image-failover
              app.kubernetes.io/component: controller
