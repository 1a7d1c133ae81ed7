# Two tasks at once: is a person's income above $50,000, and have they never married?
# The data is "Census-Income (KDD)" from the UCI Machine Learning Repository, by the US Census Bureau.
#   python prepare.py census-income.test.gz prepared && DATA=$PWD/prepared rec run job.yaml
model_dir: runs/census

data:
  train: ${DATA}/train.parquet
  eval: ${DATA}/valid.parquet
  label_fields: [income, marital]
  batch_size: 1024

# household_detail is left out, since values such as "Child 18+ never marr" spell out a label.
features:
  - {name: age, type: raw, boundaries: {quantiles: 40}, embedding_dim: 8}
  - {name: weeks_worked, type: raw, boundaries: [1, 10, 20, 30, 40, 48, 52], embedding_dim: 8}
  - {name: hourly_wage, type: raw, boundaries: [1, 500, 750, 1000, 1500, 2000], embedding_dim: 8}
  - {name: capital_gains, type: raw, boundaries: [1, 3000, 5000, 7000, 10000, 20000], embedding_dim: 8}
  - {name: capital_losses, type: raw, boundaries: [1, 1500, 1850, 2000, 2400], embedding_dim: 8}
  - {name: dividends, type: raw, boundaries: [1, 100, 500, 1500, 5000, 15000], embedding_dim: 8}
  - &category {name: worker_class, type: id, vocab: {min_count: 5}, embedding_dim: 8}
  - {<<: *category, name: industry_code}
  - {<<: *category, name: occupation_code}
  - {<<: *category, name: education}
  - {<<: *category, name: enrolled}
  - {<<: *category, name: industry}
  - {<<: *category, name: occupation}
  - {<<: *category, name: race}
  - {<<: *category, name: hispanic_origin}
  - {<<: *category, name: sex}
  - {<<: *category, name: union_member}
  - {<<: *category, name: unemployment_reason}
  - {<<: *category, name: employment}
  - {<<: *category, name: tax_status}
  - {<<: *category, name: previous_region}
  - {<<: *category, name: previous_state}
  - {<<: *category, name: household_role}
  - {<<: *category, name: moved_metro}
  - {<<: *category, name: moved_region}
  - {<<: *category, name: moved_within_region}
  - {<<: *category, name: same_house}
  - {<<: *category, name: previously_sunbelt}
  - {<<: *category, name: employer_size}
  - {<<: *category, name: parents_present}
  - {<<: *category, name: father_country}
  - {<<: *category, name: mother_country}
  - {<<: *category, name: birth_country}
  - {<<: *category, name: citizenship}
  - {<<: *category, name: self_employed}
  - {<<: *category, name: veteran_survey}
  - {<<: *category, name: veteran_benefits}
  - {<<: *category, name: year}

model:
  type: mmoe

metrics: [auc, log_loss]

train:
  num_epochs: 4
  sparse_optimizer: {type: adagrad, lr: 0.02}
  dense_optimizer: {type: adam, lr: 0.001}
