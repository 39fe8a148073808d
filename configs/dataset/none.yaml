name: none               # learn online from scratch
path: null
