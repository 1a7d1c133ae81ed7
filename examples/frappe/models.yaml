# Overrides that turn job.yaml into each ranking model, for benchmarks/quality.py --models.
deepfm: []
wide_and_deep: [model.type=wide_and_deep]
xdeepfm: [model.type=xdeepfm, "model.cin_layers=[8, 8]"]
dcn: [model.type=dcn]
dcn_v2: [model.type=dcn_v2, model.cross_layers=2]
dlrm: [model.type=dlrm]
masknet: [model.type=masknet]
final_mlp: [model.type=final_mlp, "model.second={hidden_units: [128], norm: batch}"]
wukong: [model.type=wukong]
multi_tower:
  - model.type=multi_tower
  - "model.towers={who: &tower {hidden_units: [128], norm: batch}, context: *tower}"
  - "feature_groups={who: [user, item, cost], context: [daytime, weekday, isweekend, homework, weather, country, city]}"
# Frappe has no history, so the user stands in as one of a single item, and attention has nothing to choose.
din: [model.type=din, features.user.sequence_length=1, "model.sequences=[{history: [user], query: [item]}]"]
