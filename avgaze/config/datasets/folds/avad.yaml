# The folds of Tsiami, Koutras and Maragos (STAViS).
folds:
  test:
    - [V3_Speech3, V6_Basketball1, V9_News2, V10_News3, V13_Conservation2, V15_Drummer1,
      V17_Soccer1, V23_Tap3, V24_Tap4, V25_Piano1, V27_Piano3, V29_Dog2, V32_Dancers, V39_Guitar4,
      V41_Violin1]
    - [V1_Speech1, V2_Speech2, V3_Speech3, V8_News1, V11_News4, V14_Conservation3, V18_Soccer2,
      V22_Tap2, V26_Piano2, V35_Squirrel, V36_Guitar1, V38_Guitar3, V39_Guitar4, V44_Darbuka1,
      V45_Darbuka2]
    - [V4_Interview1, V5_Interview2, V7_Basketball2, V12_Conservation1, V16_Drummer2, V19_Singing1,
      V20_Singing2, V21_Tap1, V26_Piano2, V30_Dog3, V31_Bird, V34_Beat, V37_Guitar2, V40_Guitar5,
      V43_Violin3]
  never_tested: [V28_Dog1, V33_Harp, V42_Violin2]
