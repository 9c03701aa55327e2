apiVersion: apps/v1
kind: Deployment
metadata:
  name: kuik-node-eraser
  namespace: kuik-node-eraser
spec:
  replicas: 2
  template:
    spec:
      priorityClassName: kuik-node-eraser
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kuik-node-eraser
              app.kubernetes.io/component: controller
