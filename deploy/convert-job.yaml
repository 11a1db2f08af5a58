# Converts from bucket to bucket on several pods, which need no volume. Set the image and the two URLs, then:
#   kubectl create secret generic bucket-keys --from-literal=AWS_ACCESS_KEY_ID=... \
#     --from-literal=AWS_SECRET_ACCESS_KEY=... --from-literal=AWS_REGION=...
#   kubectl apply -f convert-job.yaml
# Restarted pods keep the files that were finished. It needs Kubernetes 1.31 or later.
apiVersion: v1
kind: Service
metadata:
  name: mcore-bridge
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: mcore-bridge
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mcore-bridge
spec:
  completionMode: Indexed
  completions: 4  # the same number as in parallelism and WORLD_SIZE
  parallelism: 4
  backoffLimit: 12
  activeDeadlineSeconds: 86400  # The failures that are ignored below have no other limit.
  podFailurePolicy:
    rules:
      - action: Ignore  # an eviction
        onPodConditions:
          - type: DisruptionTarget
      - action: Ignore  # the other pods, which have lost that one
        onExitCodes: {containerName: convert, operator: In, values: [4]}
      - action: FailJob  # a failed check, bad input or denied access, which would all come again
        onExitCodes: {containerName: convert, operator: In, values: [1, 2]}
  template:
    spec:
      subdomain: mcore-bridge
      restartPolicy: Never
      containers:
        - name: convert
          image: mcore-bridge:cpu
          # Each pod is one rank, without torchrun, which would turn every exit code into 1.
          command: [mcore-bridge]
          args: [convert, "s3://my-bucket/source", "s3://my-bucket/output"]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: WORLD_SIZE, value: "4"}
            - {name: LOCAL_RANK, value: "0"}
            - {name: MASTER_ADDR, value: mcore-bridge-0.mcore-bridge}
            - {name: MASTER_PORT, value: "29500"}
            - {name: MCORE_BRIDGE_DETAILED_EXIT, value: "1"}
          envFrom:
            - secretRef: {name: bucket-keys, optional: true}  # A pod's own role needs none.
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 4Gi}
