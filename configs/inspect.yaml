defaults:
  - import
  - _self_

html: null               # write a self-contained page: html=report.html
html_episodes: 50        # how many episodes get a video and plots in it
action_bound: 1.0        # warn of actions beyond this
