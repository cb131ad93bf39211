# Replicas behind vllm-router. Checked against the schemas, and never applied to a cluster: see docs/scaling.md.
apiVersion: apps/v1
kind: Deployment
metadata: {name: tokenmill}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector: {matchLabels: {app: tokenmill}}
  template:
    metadata:
      labels: {app: tokenmill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # Longer than --shutdown-timeout, so that open requests finish.
      terminationGracePeriodSeconds: 130
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 65534}
      containers:
        - name: server
          image: tokenmill
          imagePullPolicy: IfNotPresent
          args: [serve, HuggingFaceTB/SmolLM2-360M-Instruct, --quantization=int8, --host=0.0.0.0, --shutdown-timeout=120, --log-format=json]
          ports: [{name: http, containerPort: 8000}]
          # The plan and the number of threads follow these limits.
          resources: {limits: {cpu: "4", memory: 4Gi}}
          # The port opens at once, and answers when the model has loaded.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 900}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 1}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, emptyDir: {}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: tokenmill}
spec: {maxUnavailable: 1, selector: {matchLabels: {app: tokenmill}}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: tokenmill-router}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: tokenmill-router}
rules: [{apiGroups: [""], resources: [pods], verbs: [get, list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: tokenmill-router}
subjects: [{kind: ServiceAccount, name: tokenmill-router}]
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tokenmill-router}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: tokenmill-router}
spec:
  replicas: 1
  selector: {matchLabels: {app: tokenmill-router}}
  template:
    metadata: {labels: {app: tokenmill-router}}
    spec:
      serviceAccountName: tokenmill-router
      terminationGracePeriodSeconds: 130
      securityContext: {runAsNonRoot: true}
      containers:
        - name: router
          image: vllm-router
          imagePullPolicy: IfNotPresent
          env: [{name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --policy=cache_aware
            - --service-discovery
            - --selector=app=tokenmill
            - --service-discovery-port=8000
            - --service-discovery-namespace=$(NAMESPACE)
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /readiness, port: http}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /liveness, port: http}}
---
apiVersion: v1
kind: Service
metadata: {name: tokenmill}
spec: {selector: {app: tokenmill-router}, ports: [{port: 8000, targetPort: http}]}
