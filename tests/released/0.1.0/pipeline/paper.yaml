description: >
  The experiment of Mouri Sardarabadi and van der Veen (2012), simulated: 24 subbands of one station,
  10 s each, the 4 λ mask and two factors. It needs no download.
output: ../results/paper
stages:
  - simulate:
      subbands: 24
      low: 45.3
      high: 67.3
      bandwidth: 156.25
      duration: 10
  - image:
      mask: 4
      factors: 2
