apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pgpod
spec:
  replicas: 3
  serviceName: pgpod
  # Pods start in parallel, since a member may have to hear from the others before it is ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      pgpod-cluster: pgpod
  template:
    metadata:
      labels:
        pgpod-cluster: pgpod
      annotations:
        kubectl.kubernetes.io/default-container: postgres
    spec:
      serviceAccountName: pgpod
      enableServiceLinks: false
      # Longer than PGPOD_STOP_TIMEOUT, which is 25s.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {pgpod-cluster: pgpod}
            - weight: 50
              podAffinityTerm:
                topologyKey: topology.kubernetes.io/zone
                labelSelector:
                  matchLabels: {pgpod-cluster: pgpod}
      containers:
        - name: postgres
          # Built from the Dockerfile. Name your registry's copy under `images:` in a kustomization.
          image: localhost/pgpod:dev
          ports:
            - {name: postgres, containerPort: 5432}
            - {name: status, containerPort: 8000}
          env:
            - {name: PGDATA, value: /pgdata/data}
            - {name: PGPOD_CONFIG, value: /etc/pgpod/settings/pgpod.yaml}
            - {name: PGPOD_CONTROL_PLANE, value: kubernetes}
            - {name: PGPOD_TOKEN_FILE, value: /etc/pgpod/secrets/token}
            - {name: PGPOD_REPLICATION_PASSWORD_FILE, value: /etc/pgpod/secrets/replication-password}
            - {name: PGPOD_APP_PASSWORD_FILE, value: /etc/pgpod/secrets/app-password}
            - name: PGPOD_CLUSTER
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['pgpod-cluster']"}
            - name: PGPOD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          # These two probes check only the agent, so that a long clone or crash recovery is never killed.
          startupProbe:
            httpGet: {path: /startupz, port: status}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /pgdata}
            - {name: settings, mountPath: /etc/pgpod/settings, readOnly: true}
            - {name: secrets, mountPath: /etc/pgpod/secrets, readOnly: true}
            - {name: podinfo, mountPath: /etc/podinfo, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: socket, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: pgpod}
        - name: secrets
          secret: {secretName: pgpod, defaultMode: 288} # 0440
        # Tells the agent whether a sidecar was injected, before that sidecar listens.
        - name: podinfo
          downwardAPI:
            items:
              - path: annotations
                fieldRef: {fieldPath: metadata.annotations}
        - name: shm
          emptyDir: {medium: Memory}
        - name: socket
          emptyDir: {medium: Memory}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
