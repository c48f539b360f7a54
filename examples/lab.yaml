name: lab
servers:
  fast: {memory: 4Gi, bandwidth: 25Gbit}
  slow: {memory: 2Gi, bandwidth: 10Gbit}
workers:
  new: {speed: 10}
  recent: {speed: 9}
  old: {speed: 5}
