# All proxies share one ServiceAccount, and RBAC cannot tell them apart. Without these policies, one node could
# speak for any other.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kuik-image-cache-own-node
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [kuik.enix.io]
        apiVersions: ["*"]
        resources: [imagepeers, imagepeers/status]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: proxy
      expression: request.userInfo.username.endsWith(':kuik-image-cache-proxy')
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: a proxy may write only the ImagePeer of its own node
    - expression: >-
        oldObject == null
        ? !object.?spec.?pulls.hasValue()
        : object.?spec.?pulls == oldObject.?spec.?pulls
      message: only the cache may tell a node what to pull
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kuik-image-cache-own-node
spec:
  policyName: kuik-image-cache-own-node
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kuik-image-cache-startup-taint
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes]
        operations: [UPDATE]
  matchConditions:
    - name: kuik
      expression: >-
        request.userInfo.username.endsWith(':kuik-image-cache-proxy') ||
        request.userInfo.username.endsWith(':kuik-image-cache')
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
  validations:
    - expression: >-
        request.userInfo.username.endsWith(':kuik-image-cache') ||
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: a proxy may change only its own node
    - expression: >-
        object.spec.?taints.orValue([]) ==
        oldObject.spec.?taints.orValue([]).filter(taint, !(taint.key in
        ['kuik.enix.io/proxy-not-ready', 'startup-taint.cluster-autoscaler.kubernetes.io/kuik-proxy-not-ready']))
      message: kuik may only lift its own start-up taint
    - expression: |-
        ['labels', 'annotations', 'ownerReferences', 'finalizers'].all(field,
          variables.new.metadata[?field] == variables.old.metadata[?field]) &&
        ['podCIDR', 'podCIDRs', 'providerID', 'unschedulable', 'configSource', 'externalID'].all(field,
          variables.new.spec[?field] == variables.old.spec[?field])
      message: kuik may only lift its own start-up taint
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kuik-image-cache-startup-taint
spec:
  policyName: kuik-image-cache-startup-taint
  validationActions: [Deny]
