# Is a person's income above $50,000? The columns are those of job.yaml, and the model is boosted trees.
#   python prepare.py census-income.test.gz prepared && DATA=$PWD/prepared rec run lightgbm.yaml
model_dir: runs/census-lightgbm

# A tenth of the training rows chose the settings and chooses the number of trees, so valid.parquet is only measured.
data:
  train: ${DATA}/train.parquet
  holdout: {by: survey_weight, fraction: 0.1}
  test: ${DATA}/valid.parquet
  label_fields: [income]

# household_detail is left out, since values such as "Child 18+ never marr" spell out a label.
features:
  - {name: age, type: raw}
  - {name: weeks_worked, type: raw}
  - {name: hourly_wage, type: raw}
  - {name: capital_gains, type: raw}
  - {name: capital_losses, type: raw}
  - {name: dividends, type: raw}
  - &category {name: worker_class, type: id, vocab: {min_count: 5}}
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

model: {type: lightgbm, learning_rate: 0.03, feature_fraction: 0.3, patience: 100}

metrics: [auc, log_loss]
