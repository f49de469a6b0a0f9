# The folds of Tsiami, Koutras and Maragos (STAViS).
folds:
  test:
    - [clip2, clip4, clip11, clip14, clip15]
    - [clip5, clip7, clip10, clip12, clip13]
    - [clip1, clip3, clip6, clip8, clip9]
