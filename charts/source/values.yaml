# Every value of the charts. `cargo xtask generate` writes each chart's values.yaml and schema from this, and
# docs/values.md. A value has the type of its default, and its `schema` is added to that.

# What several values' schemas share. Each pattern takes no more than the flag that the value becomes.
shapes:
  - &name {pattern: '^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?)?$'}
  - &namespace {pattern: '^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?$'}
  - &texts {additionalProperties: {type: string}}
  - &objects {items: {type: object}}
  - &flags {items: {type: [string, number]}}
  - &patterns {items: {type: string, format: regex, maxLength: 4096}}
  - &file-names {items: {type: string, pattern: '^[-._a-zA-Z0-9]+$'}}
  - &proxy-url {pattern: '^\S*$'}
  - &bytes {pattern: '^([0-9]{1,15}|[0-9]{1,12}(\.[0-9]+)? ?([kKmMgGtT][iI]?[bB]?|[bB]))?$'}
  - &duration
    pattern: '^([0-9]{1,4}d)?([0-9]{1,6}(\.[0-9]{1,6})?h)?([0-9]{1,7}(\.[0-9]{1,6})?m)?([0-9]{1,9}(\.[0-9]{1,6})?s)?([0-9]{1,9}ms)?$'
  - &at-least-a-second
    allOf:
      - *duration
      - pattern: '^$|(^|[dhm])0*[1-9][0-9]*(\.[0-9]+)?([dhs]|m[0-9]|m$)|\.[1-9][0-9]*(h|m[0-9]|m$)'
  - &count {type: integer, minimum: 0, maximum: 1000000}
  - &text {type: string}
  - &switch {type: boolean}
  - &go-duration {type: string, minLength: 1, not: {pattern: d}, allOf: [*duration]}
  - &go-interval {type: string, minLength: 1, not: {pattern: d}, allOf: [*at-least-a-second]}
  - &quantity {type: [string, number], minimum: 0, pattern: '^[0-9]+(\.[0-9]+)?([mkMGT]|[KMGT]i)?$'}
  - &eraser-resources {type: object, additionalProperties: false, properties: {mem: *quantity, cpu: *quantity}}
  - &eraser-component
    type: object
    additionalProperties: false
    properties:
      enabled: *switch
      image: {type: object, additionalProperties: false, properties: {repo: *text, tag: *text}}
      request: *eraser-resources
      limit: *eraser-resources
      config: *text
  - &eraser-manager
    type: object
    additionalProperties: false
    properties:
      runtime:
        type: object
        additionalProperties: false
        properties: {name: {enum: [containerd, crio, dockershim]}, address: {type: string, pattern: '^$|^unix:///'}}
      scheduling:
        type: object
        additionalProperties: false
        properties: {repeatInterval: *go-interval, beginImmediately: *switch}
      imageJob:
        type: object
        additionalProperties: false
        properties:
          successRatio: {type: number, minimum: 0, maximum: 1}
          cleanup:
            type: object
            additionalProperties: false
            properties: {delayOnSuccess: *go-duration, delayOnFailure: *go-duration}
          maxConcurrentNodes: *count
          nodeDeadline: *go-interval
      nodeFilter:
        type: object
        additionalProperties: false
        properties: {type: {enum: [exclude, include]}, selectors: {type: array, items: *text}}
      pullSecrets: {type: array, items: *text}
      priorityClassName: *text
      additionalPodLabels: {type: object, additionalProperties: *text}
      dryRun: *switch
      keepNewest: *count
      keepLastCopy: *switch
      seLinuxOptions:
        type: object
        additionalProperties: false
        properties: {user: *text, role: *text, type: *text, level: *text}
      scratchSizeLimit: *quantity
    # The controller takes these of Eraser's, and warns that they do not apply.
    patternProperties: {'^(extraScannerVolumes|extraScannerVolumeMounts|profile|otlpEndpoint|logLevel)$': {}}

# All six charts have these.
global:
  - key: global.imageRegistry
    default: ""
    about: Where kuik's own images are, such as registry.example/platform. Set this, or each image.repository.
  - key: global.imagePullSecrets
    default: []
    schema:
      items: {type: [string, object], required: [name], additionalProperties: false, properties: {name: *text}}
    about: "Pull secrets for those images, as names or as {name: NAME}. Each controller's namespace must have them."
  - key: global.preset
    default: ""
    allowed: ["", aks, bottlerocket, eks, gke, k0s, k3s, kind, openshift, rke2, talos]
    about: The distribution, as kubectl kuik doctor names it.
  - key: global.insecureRegistries
    default: []
    schema: {items: {type: string, pattern: '^[^/\s]+$'}}
    about: Registries whose certificate is not checked, and that may speak plain HTTP.
  - {key: global.commonLabels, default: {}, schema: *texts, about: More labels for every object and pod of the chart.}
  - {key: global.commonAnnotations, default: {}, schema: *texts, about: More annotations for those.}
  - {key: global.tolerations, default: [], schema: *objects, about: More tolerations for every pod. The eraser's agents tolerate every taint.}
  - {key: global.https_proxy, default: "", schema: *proxy-url, about: "The proxy on the way to registries, for every pod and the eraser's agents."}
  - {key: global.http_proxy, default: "", schema: *proxy-url, about: The same for plain HTTP.}
  - {key: global.no_proxy, default: "", about: "The hosts and networks that are reached directly, with commas between."}
  - {key: global.rootCertificateAuthorities.secretName, default: "", schema: *name, about: "A Secret with authorities that registries may use, in each controller's namespace."}
  - {key: global.rootCertificateAuthorities.configMapName, default: "", schema: *name, about: A ConfigMap in its place.}
  - {key: global.rootCertificateAuthorities.keys, default: [ca.crt], schema: *file-names, about: Its keys that hold PEM files.}

# The chart of each controller has these. A later entry for the same key replaces one.
controller:
  - {key: enabled, default: true, about: Whether the chart of all five installs this controller.}
  - {key: image.repository, default: "", about: The image without its tag. By default it is in global.imageRegistry.}
  - {key: image.tag, default: "", about: By default the chart's appVersion.}
  - {key: image.digest, default: "", schema: {pattern: "^(sha256:[0-9a-f]{64})?$"}, about: Pins the image.}
  - {key: image.pullPolicy, default: "", allowed: ["", Always, IfNotPresent, Never], about: By default that of Kubernetes.}
  - {key: namespace, default: "", schema: *namespace, about: "An existing namespace to run in. By default the controller has its own, such as kuik-tag-policy."}
  - {key: createNamespace, default: true, about: "Whether that own namespace is made, with its Pod Security label, if it is not there."}
  - {key: installCRDs, default: true, about: Whether its CustomResourceDefinitions are installed and upgraded.}
  - {key: replicas, default: 2, about: "One leads, and the others stand by."}
  - {key: logFormat, default: json, allowed: [json, text], about: How log lines are written.}
  - {key: logLevel, default: "", schema: {pattern: '(?i)^(([a-z0-9_:]+=)?(off|error|warn|info|debug|trace)(,|$))*$'}, about: "A level such as debug, or a filter. By default info."}
  - {key: extraArgs, default: [], schema: *flags, about: "More flags for the controller, from the reference."}
  - {key: env, default: [], schema: {items: {type: object, required: [name], properties: {name: *text, value: *text}}}, about: "More environment variables for all its pods, such as HTTPS_PROXY."}
  - key: resources
    default: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 256Mi}}
    about: Those of the controller.
  - {key: nodeSelector, default: {kubernetes.io/os: linux}, about: That of the controller.}
  - {key: tolerations, default: [], schema: *objects, about: Those of the controller.}
  - {key: affinity, default: {}, about: That of the controller.}
  - {key: priorityClassName, default: "", schema: *name, about: By default the chart makes a class for the controller.}
  - {key: podLabels, default: {}, schema: *texts, about: More labels for all its pods.}
  - {key: podAnnotations, default: {}, schema: *texts, about: Annotations for all its pods.}
  - {key: serviceAccountAnnotations, default: {}, schema: *texts, about: "Those of the controller's ServiceAccount, such as its cloud identity."}
  - {key: livenessProbe, default: {}, about: "Timings for all its pods, such as timeoutSeconds."}
  - {key: readinessProbe, default: {periodSeconds: 2}, about: Timings for all its pods.}
  - {key: extraVolumes, default: [], schema: *objects, about: More volumes for all its pods.}
  - {key: extraVolumeMounts, default: [], schema: *objects, about: Their mounts.}
  - key: securityContext
    default: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
    required: true
    about: That of all its pods.
  - key: containerSecurityContext
    default: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
    required: true
    about: That of their containers.
  - key: strategy
    default: {}
    schema:
      additionalProperties: false
      properties: {type: {enum: [RollingUpdate, Recreate]}, rollingUpdate: {type: object}}
    about: That of its Deployments. The one with the cache's volume is always recreated.
  - {key: rootCertificateAuthorities.secretName, default: "", schema: *name, about: A Secret with authorities in place of the global ones.}
  - {key: rootCertificateAuthorities.configMapName, default: "", schema: *name, about: A ConfigMap in its place.}
  - {key: rootCertificateAuthorities.keys, default: [ca.crt], schema: *file-names, about: Its keys that hold PEM files.}
  - {key: networkPolicy, default: true, about: Whether ingress is limited to the ports that are served.}
  - {key: disruptionBudget, default: true, about: Whether a drain takes one replica at a time.}

kuik:
  - {key: enabled, default: true, required: false, about: For the condition by which a parent chart depends on this one.}
  - {key: monitoring.enabled, default: false, about: Whether a PodMonitor and the alerts are installed for Prometheus Operator.}
  - {key: monitoring.namespace, default: monitoring, schema: *namespace, about: Their namespace.}
  - {key: monitoring.labels, default: {}, schema: *texts, about: The labels by which your Prometheus selects them.}
  - key: monitoring.docsUrl
    default: ""
    schema: {pattern: '^(https?://[-A-Za-z0-9._~:/%+@]+)?$'}
    about: Where this manual is, for each alert's runbook_url. A released chart names its own version's.
  - {key: monitoring.dashboard.enabled, default: false, about: Whether the dashboard is installed as a ConfigMap in that namespace.}
  - {key: monitoring.dashboard.labels, default: {grafana_dashboard: "1"}, schema: *texts, about: The labels by which Grafana's sidecar finds it.}
  - {key: monitoring.dashboard.annotations, default: {}, schema: *texts, about: "Its annotations, such as the one for a folder."}

image-cache:
  - key: mode
    default: OnFailure
    allowed: [OnFailure, Always, Never, Mirror]
    about: When a pod's images are rewritten. Mirror is Never with the mirror on.
  - {key: mirror, default: false, about: Whether the runtime asks the proxy first.}
  - key: mirrorSetup
    default: ""
    allowed: ["", containerd, cri-o, platform]
    about: Whose files each proxy writes for that. With platform, the nodes' settings name it. By default as the preset needs.
  - {key: serveRefusedLogins, default: false, about: Whether a login that its registry begins to refuse goes on getting the digests that it had.}
  - {key: backgroundBandwidth, default: "", schema: *bytes, about: "The most bytes a second for images that no node waits for, such as 20Mi. By default no limit."}
  - {key: holdMovedTags.repositories, default: [], schema: *patterns, about: Regular expressions for the repositories whose tags are held when they move.}
  - {key: holdMovedTags.minimumAge, default: "", schema: *at-least-a-second, about: "How long such a tag must stand for new content before pods get it, such as 72h."}
  - {key: holdMovedTags.publicKeys, default: [], schema: {items: {type: string, pattern: '-----BEGIN PUBLIC KEY-----\r?\n[A-Za-z0-9+/=\s]{44,}\n-----END PUBLIC KEY-----'}}, about: "Keys as in cosign.pub, whose signature releases that content at once."}
  - {key: namespaceLimit, default: "", schema: *bytes, about: "The most that one namespace's images may take, such as 20Gi. By default nine tenths of what the others leave."}
  - {key: peers, default: false, about: Whether nodes serve each other. It gives each proxy containerd's socket.}
  - {key: autoPullAhead, default: false, about: "Whether a workload's new images are pulled onto its nodes while it rolls. It needs peers."}
  - {key: store.size, default: 50Gi, schema: {pattern: "^[1-9][0-9]{0,5}(Gi|Ti)$"}, about: "The size of the volume, in Gi or Ti."}
  - {key: store.limit, default: "", schema: *bytes, about: "The most that images may take. By default nine tenths of store.size, and on S3 no limit."}
  - {key: store.storageClass, default: "", about: By default that of the cluster.}
  - {key: store.existingClaim, default: "", schema: *name, about: A claim to use in place of a new one. Set store.size to its size.}
  - {key: store.s3.enabled, default: false, about: Whether the store is a bucket.}
  - {key: store.s3.secretName, default: kuik-image-cache-s3, schema: *name, about: The Secret with KUIK_STORE and the AWS variables.}
  - {key: replicas, default: 3, about: Those of a store on S3. A volume has one.}
  - key: resources
    default: {requests: {cpu: 50m, memory: 64Mi}, limits: {memory: 512Mi}}
    about: Those of the controller.
  - {key: expiryDelay, default: "", schema: {anyOf: [*duration, {pattern: '^[0-9]{1,4}$'}]}, about: "How long an unused image is kept, such as 48h or 7d. By default 30 days."}
  - {key: updateInterval, default: "", schema: *at-least-a-second, about: "How often cached tags are refreshed, such as 1h. By default only when a node pulls."}
  - {key: architectures, default: [], schema: {items: {type: string, pattern: '^([a-z0-9_.]{1,32}/){0,2}[a-z0-9_.]{1,32}$'}}, about: The platforms to cache. By default those of the nodes.}
  - {key: ignoreNamespaces, default: [], schema: {items: {type: string, pattern: '^[a-z0-9][-a-z0-9]*\*?$'}}, about: Namespaces that are left alone. A name may end in *.}
  - {key: ignoreImages, default: [], schema: *patterns, about: Regular expressions for images that are left alone.}
  - {key: acceptImages, default: [], schema: *patterns, about: "If there are any, only images that match one are cached."}
  - {key: ignorePullPolicyAlways, default: false, about: Whether containers with that pull policy are left alone.}
  - {key: protectKubeSystem, default: false, about: "Whether the images of kube-system are cached, and its pods rescued."}
  - &custom-resources
    key: customResources
    default: false
    about: Whether it may read the operators' kinds that the shipped rules name.
  - {key: credentialProviders.enabled, default: false, about: Whether the node's credential provider plugins run in the cache's pod.}
  - {key: credentialProviders.config, default: /etc/eks/image-credential-provider/config.json, about: Their configuration on the node.}
  - {key: credentialProviders.binDir, default: /etc/eks/image-credential-provider, about: Their directory on the node.}
  - {key: webhook.certManager, default: false, about: Whether cert-manager issues the certificate in place of the controller.}
  - {key: webhook.timeoutSeconds, default: 3, schema: {minimum: 1, maximum: 30}, about: After this long a pod is admitted unchanged.}
  - {key: webhook.matchExpressions, default: [], schema: *objects, about: More requirements for the labels of the pods that are rewritten.}
  - {key: routers.replicas, default: 2, about: They admit and repair pods while the store's pod is away.}
  - key: routers.resources
    default: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 256Mi}}
    about: Those of each router.
  - {key: proxy.port, default: 7439, schema: {minimum: 1024, maximum: 65535, not: {const: 7440}}, about: The port on each node's loopback. Rewritten pods have it in their images.}
  - {key: proxy.extraArgs, default: [], schema: *flags, about: More flags for each proxy.}
  - key: proxy.resources
    default: {requests: {cpu: 10m, memory: 24Mi}, limits: {memory: 128Mi}}
    about: Those of each proxy.
  - {key: proxy.nodeSelector, default: {kubernetes.io/os: linux}, about: Pods on other nodes are not protected.}
  - {key: proxy.tolerations, default: [{operator: Exists}], schema: *objects, about: Those of each proxy.}
  - {key: proxy.affinity, default: {}, about: That of each proxy. Fargate and virtual nodes are always avoided.}
  - {key: proxy.securityContext, default: {}, about: What differs for each proxy's pod. It runs as root if it needs the runtime's files.}
  - key: proxy.updateStrategy
    default: {}
    schema:
      additionalProperties: false
      properties: {type: {enum: [RollingUpdate, OnDelete]}, rollingUpdate: {type: object}}
    about: That of the DaemonSet.
  - {key: restoreOnUninstall, default: needed, allowed: [needed, all], about: Which containers get their own image names back.}

tag-policy:
  - {key: workloadIdentity, default: false, about: Whether it may log in to a cloud as the ServiceAccount that a resource names.}

image-failover:
  - *custom-resources

node-eraser:
  - *custom-resources
  - key: config
    default: {}
    schema:
      # The older versions have other fields, which the controller converts.
      if: {required: [apiVersion], properties: {apiVersion: {enum: [eraser.sh/v1alpha1, eraser.sh/v1alpha2]}}}
      else:
        additionalProperties: false
        patternProperties: {'^(metadata|health|metrics|webhook|leaderElection)$': {}}
        properties:
          apiVersion: {const: eraser.sh/v1alpha3}
          kind: {const: EraserConfig}
          manager: *eraser-manager
          components:
            type: object
            additionalProperties: false
            properties:
              collector: *eraser-component
              remover: *eraser-component
              scanner: {<<: *eraser-component, patternProperties: {'^volumes$': {}}}
    about: The manager and components of Eraser's configuration. Without any, the schedule is a dry run.

remote-sync:
  - key: resources
    default: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 512Mi}}
    about: Those of the controller.
