# Converts on several pods. Set the image, the claim and the two paths, then: kubectl apply -f convert-job.yaml
# The claim must be ReadWriteMany. Restarted pods resume where they stopped.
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
  completions: 4  # the same number as in parallelism and --nnodes
  parallelism: 4
  backoffLimit: 12
  template:
    spec:
      subdomain: mcore-bridge
      restartPolicy: Never
      containers:
        - name: convert
          image: mcore-bridge:cpu
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          command: [torchrun]
          args:
            - --nnodes=4
            - --nproc-per-node=2
            - --node-rank=$(NODE_RANK)
            - --master-addr=mcore-bridge-0.mcore-bridge
            - --master-port=29500
            - -m
            - mcore_bridge
            - convert
            - /data/source
            - /data/output
          resources:
            requests: {cpu: "8", memory: 4Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: checkpoints
