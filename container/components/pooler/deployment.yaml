# It has no rights. It only gives the poolers an identity of their own in a mesh.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pgpod-pooler
automountServiceAccountToken: false
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pgpod-pooler
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      pgpod-pooler: pgpod
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgpod-pooler
spec:
  replicas: 2
  selector:
    matchLabels:
      pgpod-pooler: pgpod
  template:
    metadata:
      # Never pgpod-cluster: the members take every pod with that label for one of them.
      labels:
        pgpod-pooler: pgpod
      annotations:
        kubectl.kubernetes.io/default-container: pooler
    spec:
      serviceAccountName: pgpod-pooler
      enableServiceLinks: false
      # Longer than the preStop hook and PGPOD_STOP_TIMEOUT, which is 25s, together.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {pgpod-pooler: pgpod}
      containers:
        - name: pooler
          image: localhost/pgpod:dev
          args: [pgpod, pooler]
          ports:
            - {name: postgres, containerPort: 5432}
            - {name: status, containerPort: 8000}
          env:
            - {name: PGPOD_CONFIG, value: /etc/pgpod/settings/pgpod.yaml}
            # The headless Service, which names every member.
            - {name: PGPOD_PEERS, value: pgpod}
            - {name: PGPOD_POOLER_PASSWORD_FILE, value: /etc/pgpod/secrets/pooler-password}
            - name: PGPOD_CLUSTER
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['pgpod-pooler']"}
          lifecycle:
            # The Service still sends new clients here for a moment after the pod is deleted.
            preStop:
              exec: {command: [sleep, "5"]}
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
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: settings, mountPath: /etc/pgpod/settings, readOnly: true}
            - {name: secrets, mountPath: /etc/pgpod/secrets, readOnly: true}
            - {name: podinfo, mountPath: /etc/podinfo, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: settings
          configMap: {name: pgpod-pooler}
        - name: secrets
          secret:
            secretName: pgpod
            defaultMode: 288 # 0440
            # Not the token, with which it could change roles.
            items: [{key: pooler-password, path: pooler-password}]
        - name: podinfo
          downwardAPI:
            items:
              - path: annotations
                fieldRef: {fieldPath: metadata.annotations}
        - name: shm
          emptyDir: {medium: Memory}
