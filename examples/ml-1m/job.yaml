# Which other films will a user rate? The order of the ratings is not known.
# The data is MovieLens-1M (Harper and Konstan, 2015), as split in xue-pai/UltraGCN. It is for research only.
#   python prepare.py ml-1m prepared && DATA=$PWD/prepared rec run job.yaml
model_dir: runs/ml-1m

# The split has no validation part, and this job chooses nothing on the rows that it measures.
data:
  train: ${DATA}/train.csv
  eval: ${DATA}/test.csv

retrieval:
  item_id_field: item
  user_id_field: user
  seen_field: history
  exclude_seen: true

model: {type: ease, l2: 500}

metrics: [recall@20, ndcg@20]
