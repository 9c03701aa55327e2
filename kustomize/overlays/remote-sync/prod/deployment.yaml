apiVersion: apps/v1
kind: Deployment
metadata:
  name: kuik-remote-sync
  namespace: kuik-remote-sync
spec:
  replicas: 2
  template:
    spec:
      priorityClassName: kuik-remote-sync
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kuik-remote-sync
              app.kubernetes.io/component: controller
