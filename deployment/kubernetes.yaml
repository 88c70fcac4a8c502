# See docs/deployment.md. Set the image, and create the Secret `suffice`, before applying this file.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: suffice
spec:
  replicas: 2
  serviceName: suffice-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: suffice }
  template:
    metadata:
      labels: { app.kubernetes.io/name: suffice }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named `vllm` would set VLLM_PORT to a URL.
      terminationGracePeriodSeconds: 150 # Covers preStop, --shutdown-timeout and the last save.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: suffice
          image: registry.example.com/suffice:0.1.0
          args: [HuggingFaceTB/SmolLM3-3B, --host, 0.0.0.0, --shutdown-timeout, "120"]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: { name: suffice, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: suffice, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: "1" }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          startupProbe: # Allows 20 minutes to download and load the model.
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # The Service stops routing to the pod before SIGTERM gives new requests a 503.
              sleep: { seconds: 10 }
          volumeMounts:
            - { name: state, mountPath: /home/suffice/.local/state }
            - { name: models, mountPath: /home/suffice/.cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 4Gi }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 1Gi }
    - metadata: { name: models }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 50Gi }
---
# Balances clients over the replicas.
apiVersion: v1
kind: Service
metadata:
  name: suffice
spec:
  selector: { app.kubernetes.io/name: suffice }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
# Gives each replica a DNS name, as in suffice-0.suffice-replicas.
apiVersion: v1
kind: Service
metadata:
  name: suffice-replicas
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: suffice }
  ports:
    - { name: http, port: 8000, targetPort: http }
