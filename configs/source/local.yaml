name: local              # this process takes turns at collecting and learning
