# The folds of Tsiami, Koutras and Maragos (STAViS).
folds:
  test:
    - [clip4, clip5, clip10, clip14, clip15, clip16, clip17, clip22, clip24, clip26, clip32, clip37,
      clip38, clip39, clip44, clip47, clip48, clip50, clip56, clip58]
    - [clip1, clip3, clip7, clip8, clip11, clip25, clip27, clip28, clip29, clip30, clip31, clip33,
      clip36, clip42, clip43, clip49, clip52, clip54, clip55, clip57]
    - [clip2, clip6, clip9, clip12, clip13, clip18, clip19, clip20, clip21, clip23, clip34, clip35,
      clip40, clip41, clip45, clip46, clip51, clip53, clip59, clip60]
