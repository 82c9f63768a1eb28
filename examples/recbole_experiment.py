import rerank

result = rerank.recbole.run_experiment(config_file_list=["examples/recbole_experiment.yaml"])
print("Before:", result["before"], "\nAfter: ", result["after"])
