//! A properties file, and the files of its config providers, mean the same to Ferry and to Kafka.

use anyhow::{Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ferry_client::{Providers, property_line, read_properties};
use ferry_compat_tests::{Java, KAFKA_4_4, Scratch};

const PROVIDERS: &str = "config.providers=file,dir
config.providers.file.class=org.apache.kafka.common.config.provider.FileConfigProvider
config.providers.dir.class=org.apache.kafka.common.config.provider.DirectoryConfigProvider
";

#[tokio::test]
async fn a_password_is_the_same_to_both() -> Result<()> {
    let folder = Scratch::new()?;
    let secrets = folder.write("secrets", "key=é€\\ \n")?;
    folder.write("secret", " é€ ")?;
    let here = folder.path().display();
    let written = "é€😀 \\ \n#=:x";
    let cases: [(Vec<u8>, &str); 14] = [
        (b"password=\xe9".into(), "é"),
        (b"password=\x80\x85\x9f".into(), "\u{80}\u{85}\u{9f}"),
        ("password=é".into(), "Ã©"),
        ("password=voilà".into(), "voilÃ\u{a0}"),
        (r"password=\u00e9\uD83D\uDE00\\ud83d".into(), r"é😀\ud83d"),
        ("password=a\\ \n  b".into(), "a"),
        ("password=a\\ b \\\r\n  #c".into(), "a b #c"),
        ("password=a\\".into(), "a"),
        ("# C:\\users \\\npassword : a\t ".into(), "a"),
        ("password=a\rpassword b".into(), "b"),
        (property_line("password", written).into(), written),
        (format!("{PROVIDERS}password=<${{file:{secrets}:key}}>").into(), "<é€ >"),
        (format!("{PROVIDERS}password=<${{dir:{here}:secret}}>").into(), "< é€ >"),
        (format!("{PROVIDERS}password=${{dir:{here}:secret}}").into(), "é€"),
    ];
    let write = |(place, (text, _)): (usize, &(Vec<u8>, _))| folder.write(&place.to_string(), text);
    let files = cases.iter().enumerate().map(write).collect::<Result<Vec<_>>>()?;
    let java = Java::new(KAFKA_4_4, "ReadProperties.java").args(&files).run().await?.success()?;
    let answers = Vec::from_iter(java.stdout.lines());
    ensure!(answers.len() == cases.len(), "{java}");

    for ((file, (_, expected)), answer) in files.iter().zip(&cases).zip(answers) {
        let kafkas = String::from_utf8(BASE64_STANDARD.decode(answer)?)?;
        let mut ours = read_properties(file)?;
        let providers = Providers::declared_in(&ours).map_err(|error| anyhow!(error))?;
        providers.resolve(&mut ours).map_err(|error| anyhow!(error))?;
        let ours = &ours["password"];
        ensure!(kafkas == *expected && ours == expected, "{expected:?}: {kafkas:?} and {ours:?}");
    }
    Ok(())
}
