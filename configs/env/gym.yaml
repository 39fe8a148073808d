id: ???                  # any Gymnasium id; +env.NAME=VALUE goes to its constructor
