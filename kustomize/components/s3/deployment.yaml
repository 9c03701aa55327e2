apiVersion: apps/v1
kind: Deployment
metadata:
  name: kuik-image-cache
  namespace: kuik-image-cache
spec:
  replicas: 3
  strategy:
    type: RollingUpdate
  template:
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kuik-image-cache
              app.kubernetes.io/component: controller
      containers:
        - name: controller
          env:
            - name: KUIK_STORE
              valueFrom:
                secretKeyRef: {name: kuik-image-cache-s3, key: KUIK_STORE}
            # Downloads wait here until they are verified.
            - {name: TMPDIR, value: /var/lib/kuik}
          envFrom:
            # With this prefix, the bucket's keys and endpoint do not reach a cloud's login.
            - {prefix: KUIK_S3_, secretRef: {name: kuik-image-cache-s3}}
      volumes:
        - name: store
          persistentVolumeClaim: null
          emptyDir: {}
