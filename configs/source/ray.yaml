name: ray                # Ray workers play the episodes; needs the ray extra
workers: 2
address: null            # HOST:PORT or auto joins a cluster; by default a Ray is started that stays on this machine
cpus: 1.0                # for each worker; a fraction suits an env that mostly waits
gpus: 0.0                # with any, a worker's policy runs on CUDA
ahead: null              # episodes asked for and not yet written, which bounds their staleness; by default 2 × workers
episode_timeout: 300.0   # seconds after which a worker counts as hung, and is replaced
