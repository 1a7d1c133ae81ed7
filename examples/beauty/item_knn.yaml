# The question of job.yaml, answered by counting which products follow each other and which have similar titles.
#   python prepare.py Beauty.txt prepared --titles titles.csv --attributes Beauty_item2attributes.json
#   DATA=$PWD/prepared rec run item_knn.yaml
model_dir: runs/beauty-item-knn

data:
  train: ${DATA}/train.csv
  eval: ${DATA}/valid.csv
  test: ${DATA}/test.csv

retrieval:
  item_id_field: item
  user_id_field: user
  seen_field: history
  exclude_seen: true
  items: ${DATA}/items.csv

# The weights of the text are left unset, so they are chosen on data.eval by the first metric.
model: {type: item_knn, text_fields: [title], attribute_fields: [attributes]}

metrics: [ndcg@10, hit_rate@10]
