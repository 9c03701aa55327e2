apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kuik-image-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: v1
kind: Service
metadata:
  name: kuik-image-cache
spec:
  selector:
    app.kubernetes.io/name: kuik-image-cache
    app.kubernetes.io/component: controller
  ports:
    - {name: pull, port: 5000, targetPort: pull}
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kuik-image-cache
spec:
  # A store on disk belongs to one process.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: kuik-image-cache
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kuik-image-cache
        app.kubernetes.io/component: controller
        app.kubernetes.io/part-of: kuik
        kube-image-keeper.enix.io/image-caching-policy: ignore
    spec:
      serviceAccountName: kuik-image-cache
      # Service variables would start with KUIK_, as the flags' do.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: kuik-image-cache
          # The limit leaves room on the volume for the downloads that are under way.
          args: [controller, --store-limit=45Gi]
          ports:
            - {name: admin, containerPort: 8080}
            - {name: pull, containerPort: 5000}
            - {name: webhook, containerPort: 9443}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/kuik}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: kuik-image-cache}
