# The folds of Tsiami, Koutras and Maragos (STAViS).
folds:
  test:
    - [CHI_1_color, CRA_2_color, DEP_2_color, GLA_1_color]
    - [CRA_1_color, FNE_1_color, GLA_2_color, LOR_1_color]
    - [CHI_2_color, DEP_1_color, FNE_2_color, LOR_2_color]
