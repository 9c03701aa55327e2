apiVersion: apps/v1
kind: Deployment
metadata:
  name: kuik-image-cache-router
  namespace: kuik-image-cache
  labels:
    app.kubernetes.io/name: kuik-image-cache
    app.kubernetes.io/part-of: kuik
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: kuik-image-cache
      app.kubernetes.io/component: router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kuik-image-cache
        app.kubernetes.io/component: router
        app.kubernetes.io/part-of: kuik
        kube-image-keeper.enix.io/image-caching-policy: ignore
    spec:
      serviceAccountName: kuik-image-cache-router
      # Service variables would start with KUIK_, as the flags' do.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kuik-image-cache
              app.kubernetes.io/component: router
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        # It has the controller's name, flags and lists, so that a patch of every Deployment fits it too.
        - name: controller
          image: kuik-image-cache
          # Routing flags belong on the controller, which publishes them to the routers.
          args: [router]
          ports:
            - {name: admin, containerPort: 8080}
            - {name: webhook, containerPort: 9443}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: []
      volumes: []
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kuik-image-cache-router
  namespace: kuik-image-cache
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: kuik-image-cache
      app.kubernetes.io/component: router
