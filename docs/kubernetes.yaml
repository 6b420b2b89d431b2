# tidegate as a sidecar. Not applied to a cluster, nor checked against the Kubernetes schemas.
# Checked: this file parses as YAML, and the tidegate.toml in it passes `tidegate check`.
# Replace both images; docs/Dockerfile builds tidegate's.
apiVersion: v1
kind: ConfigMap
metadata:
  name: app-tidegate
data:
  tidegate.toml: |
    [server]
    threads = 2
    admin = "0.0.0.0:9090"
    state_dir = "/var/lib/tidegate"
    # Serve on while the pod leaves the Service's endpoints.
    shutdown = { delay = "5s", grace = "10s" }
    # The addresses of your ingress controller, or all its callers share one allowance:
    # trusted_proxies = ["10.0.0.0/8"]

    [[listeners]]
    address = "0.0.0.0:8080"

    [upstreams.default]
    servers = ["http://127.0.0.1:3000"]

    # With more than one replica, share the counts:
    # [store]
    # url = "redis://valkey:6379"

    [limits.default]
    rate = "600/min"

    [[routes]]
    name = "all"
    paths = ["/**"]
    limits = ["default"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 1
  selector:
    matchLabels: { app: app }
  template:
    metadata:
      labels: { app: app }
    spec:
      terminationGracePeriodSeconds: 30
      containers:
        # It should listen on 127.0.0.1:3000 only, so that no caller can go round tidegate.
        - name: app
          image: app:1.0.0
          lifecycle:
            # It must outlast tidegate's delay and grace.
            preStop:
              exec: { command: [sleep, "16"] }
        - name: tidegate
          image: tidegate:0.1.0
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 9090 }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            # No subPath, or edits of the ConfigMap would not arrive.
            - { name: config, mountPath: /etc/tidegate, readOnly: true }
            - { name: state, mountPath: /var/lib/tidegate }
      volumes:
        - name: config
          configMap: { name: app-tidegate }
        # Counts outlive a restart of the container, but not of the pod. For that, use a store.
        - name: state
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: app
spec:
  selector: { app: app }
  ports:
    - { name: http, port: 80, targetPort: http }
