id: null                 # train without evaluating
