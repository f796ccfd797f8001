# accelerate launch --config_file recipes/accelerate/ddp.yaml --num_processes N your_script.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: bf16
