# What will each customer buy next? `make demo` writes the data with generate.py, fits, and recommends.
model_dir: runs/shop

log:
  events: data/events.csv
  items: data/items.csv
  users: data/users.csv
  user: user_id
  item: item_id
  time: time
  positive: {quantity: {min: 1}}  # A return is no purchase.

model:
  type: recommender
  sources: [repeat, popular, item_knn, ease]
  ranker: lightgbm
  where: {in_stock: true}
